"""Function transformations: trace, plan, apply, and the reports that read the plan."""
