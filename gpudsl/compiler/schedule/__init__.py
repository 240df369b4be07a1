"""Schedules: map a fused kernel's loops to hardware, and emit loop IR."""
