"""Holding today's agent against a recorded session.

Wherever the recorded agent had a say, the kernel's own `decide` and effects put the same question to today's, on the
state that the log gives. Whatever came from outside (input, verdicts of people, results, crashes, the clock) is in
that state already, so none of it is staged. If every answer is the same, so is the session.

Read in this order: `recording`, `player`, `comparison`, then `asking`, `passage`, `tape`, `understudy`, `hindsight`
and `report`.
"""
