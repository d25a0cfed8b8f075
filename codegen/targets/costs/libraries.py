"""Tuning of which work goes to a device's libraries, and of when launches are recorded as graphs."""

from typing import NamedTuple


class LibraryCosts(NamedTuple):
    """The defaults suit an NVIDIA GPU. Work below a threshold gains more from fusing with its neighbours."""

    # Convolutions and products
    fewest_convolution_terms: int = 1 << 18
    """The multiply-adds of the smallest convolution that goes to a library."""
    fewest_product_terms: int = 1 << 20
    """The multiply-adds of the smallest product that does, over its whole batch."""
    fewest_terms_per_matrix: int = 1 << 12
    """The same, for each matrix of the batch."""
    shallowest_product: int = 8
    """The fewest terms in each of its sums."""
    most_own_rows: int = 8
    """A product of narrow operands with so few rows is as fast in our own kernel, which also fuses."""
    most_own_decoding_rows: int = 128
    most_plain_decoding_rows: int = 8
    """With so few rows ours is faster if the library would need a copy of the other operand, dequantised or
    transposed: on a matrix unit, and without one."""
    fewest_columns_per_row: int = 4
    """That copy only matters if the other operand is so many times as large."""

    # Attention
    fewest_crossed_heads: int = 8
    """With so many in the batch, a CPU makes all three gradients in one pass. Fewer would need many parts of
    that pass to keep the threads busy, and a copy of the keys' gradients for each."""
    fewest_attention_terms: int = 1 << 35
    """The multiply-adds of the smallest attention that goes to a library, over its visible pairs.
    A smaller one would not repay the guard on the library's results, or the time that its plan takes."""
    fewest_attention_queries: int = 128
    """Fewer for each head would leave the library's tiles partly empty."""

    # Fourier transforms
    fewest_fft_elements: int = 1 << 12
    """The size of the smallest batch of transforms that goes to a library."""
    shortest_fft: int = 4
    """The least length of each transformed dimension."""

    # Factorisations and triangular systems
    widest_elementwise_matrix: int = 4
    """A stack of matrices no wider than this is elementwise work, however many they are."""
    fewest_stack_elements: int = 1 << 12
    """A smaller stack of narrow matrices fits into one kernel."""
    steps_per_solver_call: int = 32
    """A call takes one matrix, and costs about this many of our own steps, which take a whole stack."""
    steps_per_batched_matrix: int = 128
    """Batched routines give each matrix few threads, so they need a matrix for every so many steps."""
    largest_own_eigenproblem: int = 16
    """Our sweeps over a few matrices of up to this size fit one kernel, and beat a call."""
    largest_batched_eigenproblem: int = 2048
    """A larger matrix fills the device by itself."""

    # Graphs
    fewest_graph_nodes: int = 4
    """Fewer launches are as fast one by one."""
    most_graphs: int = 16
    """How many a program keeps. Each holds addresses, and pools give a caller's loop the same few again."""
    most_unrolled_nodes: int = 256
    """A counted loop of no more launches than this is unrolled whole."""
    nodes_per_trip: int = 32
    """The trips of a longer one are grouped to about this many launches, since each decision takes time."""
