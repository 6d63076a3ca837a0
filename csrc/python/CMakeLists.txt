find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})

pybind11_add_module(_native NO_EXTRAS block_queue.cc bridge.cc key_index.cc ledger.cc
                    memory.cc module.cc ops.cc pace.cc shelf.cc swap.cc)
target_compile_options(_native PRIVATE -O2)
target_link_libraries(_native PRIVATE fd_ops_core)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION fd_ops)
