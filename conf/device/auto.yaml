kind: auto # a GPU if there is one that the framework can use, else the CPU
