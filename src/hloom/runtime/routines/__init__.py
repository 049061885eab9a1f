"""Native routines of the runtime that are written as Python functions, and compiled once for a processor."""
