kind: auto # the first accelerator that the framework can use, else the CPU; the summary says why
