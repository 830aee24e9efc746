"""The linear law at a set point: finding the point, solving Riccati's equation, and deciding where the law is used."""
