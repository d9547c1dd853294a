"""OpenCL devices: finding them, their memory and queues, and building programs for them."""
