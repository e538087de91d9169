"""The CPU target: plans and their costs, the schedule, and the C that they become."""
