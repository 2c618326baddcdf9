"""How an operation gets from a call to its kernels.

`op` checks a call's arguments and caches its launches, `step` shares them among a step's layers, and `launch`
binds a kernel's arguments and starts it. `overlap` refuses outputs that share memory with other arguments.
"""
