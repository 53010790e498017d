"""What the three ways in share: run a step or a cell as its settings ask."""
