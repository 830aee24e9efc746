"""The one Bellman engine: model -> rows -> operator -> solver.

Every method reduces its problem to N nodes, and gives each node and choice a row

    Q(i, c) = reward + discount * (a weighted average of V).

The backup T sets V(i) to the largest Q(i, c). If beta is the largest discount, T shrinks distances in the
sup norm by beta, so ||TV - V*|| <= beta / (1 - beta) ||TV - V||.
"""
