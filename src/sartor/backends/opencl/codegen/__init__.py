"""From a kernel's statements to OpenCL C."""
