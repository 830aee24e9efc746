"""The one engine behind `solve_hjb`, `solve_dp`, `solve_safety` and FERL's replay."""
