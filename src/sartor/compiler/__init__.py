"""From a typed graph to programs: optimises it, assigns back ends, and plans its memory."""
