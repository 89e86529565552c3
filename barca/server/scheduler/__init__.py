"""The scheduler, which queues a run at each tick of a schedule.

timetable  decides when each schedule fires, with no clock and no I/O
scheduler  the loop that gives the timetable the time, and queues the runs
watch      notices edited source files, for `--watch`
"""
