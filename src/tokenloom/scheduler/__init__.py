"""Requests, pages, recurrent states and the prefix cache. It imports no torch, and gives a `StepPlan` of plain data."""
