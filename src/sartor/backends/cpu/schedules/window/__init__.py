"""The schedules for `Window`: depthwise convolution and pooling."""
