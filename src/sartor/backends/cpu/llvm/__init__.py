"""From a kernel's statements to LLVM IR, and from there to loaded machine code."""
