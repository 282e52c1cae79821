"""The pure core: no I/O, no clock, no randomness.

`evolve` folds one event into a session's state. `decide` looks at that state and says which events to
record and which effect to perform next. Resuming after a crash is folding the log and deciding again.

Read in this order: `state`, `evolve`, `decide`, then `calls`, `answers`, `turns`, `closing` and `programs`.
"""
