"""Says why a spec has no solution, or why a package cannot move, and what to change."""
