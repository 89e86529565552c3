"""The kernel watch, which sees the files that native code and child processes use. It needs Linux.

watch          the worker's side: turning it on, and attributing each access
monitor        the worker's parent process, and the connection to it
notifications  the monitor's side: answering system calls, and keeping those that matter
syscalls       the seccomp filter, and reading a call's arguments
native_reads   dropping the accesses that only expanded a pattern
"""
