"""Never stores a large array over pairs that is cheap to remake, such as attention's scores.

`planes` finds such arrays and the folds that consume them, and `terms` states their elements as scalars.
`softmax` frees the folds of a softmax from waiting for one another, `ceilings` works out which blocks add
nothing, and `passes` makes the `pairwise_fold` ops. `rewriter` drives all that, where `worth` says it pays.
"""
