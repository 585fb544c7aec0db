"""Kernel selection: the start-up check that decides which fast paths a run uses.

On a GPU, library versions and shapes that were not seen before, each fast path runs against its reference in a child
process. It is used if it agrees with the reference and is faster. The setting `compute.first_contact` turns the check
on or off.

    choice.py          the entry point: reuses a stored selection, or checks the fast paths one after another
    selection.py       the result, as it is stored with a run and in the cache
    verdicts.py        whether a fast path has passed, and the reason for the log
    check_process.py   starts the child process and enforces the time limits
    child.py           the child's program, which compares and times
    workloads.py       the work that is compared: one block, or one optimizer update
    messages.py        what the two processes send each other
"""
