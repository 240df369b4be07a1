"""The loop IR that schedules emit and printers read, and the scalar code that all targets share."""
