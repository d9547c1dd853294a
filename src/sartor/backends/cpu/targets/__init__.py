"""The processors that the cpu back end generates code for, and their instruction sets.

The schedules know no instruction set by name. They read its `Isa` record, so a new one for x86-64
or 64-bit Arm takes these steps:

1. In `mac_instructions.py`, describe each new multiply-accumulate instruction as a
   `MacInstruction`, with a function that emits it. `SDOT` is a short example.
2. In `isa.py`, define an `Isa` that names those instructions and the LLVM features that it needs,
   as `DOTPROD` does. Add it to `ALL`, which is ordered best first.
3. In `features.py`, add a processor that has it to `_NAMED`, so that its code can be listed on any
   machine. A new Arm feature also needs a row in `_ARM_FEATURES`. On x86, LLVM detects it.
4. Add its instructions to the cases in `tests/backends/cpu/test_machine_code.py`, which reads the
   generated code. To run tests with it, set `SARTOR_ISA` to its name.

A new architecture also needs a case wherever `architecture` is tested, in this package and in
`llvm/expressions.py`.
"""
