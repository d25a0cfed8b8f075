"""Tuning of the HLO passes."""

from typing import NamedTuple


class PassCosts(NamedTuple):
    """The defaults suit a CPU. *Work* is counted in vector instructions for each element."""

    vector_lanes: int = 8
    """The elements that one instruction is taken to handle."""

    # Expanders
    largest_inline_substitution: int = 8
    """Up to this size, the expansion of a real Cholesky factorisation or triangular solve beats LAPACK."""
    largest_inline_factorisation: int = 4
    """The same, for LU and QR."""
    fewest_batched_matrices: int = 1024
    largest_batched_matrix: int = 16
    """With so many matrices, which LAPACK takes one by one, all four are expanded up to this size."""
    most_unrolled_columns: int = 8
    """A factorisation this narrow is unrolled, so that its masks are constants and its slices static."""
    panel_columns: int = 32
    """A wider factorisation runs on panels of this width, and matrix products do the rest of its work."""
    most_unrolled_pooling_terms: int = 32
    """Up to this many taps, or overlapping windows, `select_and_scatter` becomes elementwise ops."""

    # Fourier transforms
    largest_fft_prime: int = 127
    """A length with a larger prime factor is transformed by Bluestein's method."""
    fft_stage: int = 20
    """A stage costs its radix plus this much, for its passes over memory."""
    largest_twiddle_table: int = 1 << 14
    """A table with more factors becomes the product of a coarse and a fine one."""
    shortest_dft: int = 16
    """Products do the stages of shorter transforms, even where the op `dft` exists."""
    largest_dft_prime: int = 31
    """They also do those whose length has a larger prime factor."""
    longest_dft_radix: int = 1024
    """One `dft` of this length fits in cache."""
    fewest_dft_transforms: int = 8
    """A `dft` runs transforms side by side in vectors, so it needs about this many."""

    # Simplification
    most_folded_elements: int = 1 << 10
    """The size of the largest constant that is computed at compile time."""
    fewest_uses_of_term_sums: int = 8
    """A zero point leaves a product if so many rows share the sums of the other operand that this takes."""
    most_unrolled_terms: int = 2
    """A product with so few terms in each sum becomes a multiplication and a reduction, which fuse."""
    most_unrolled_terms_when_small: int = 8
    """The same, for a result that fits in registers."""
    negligible_hoisted_bytes: int = 1 << 16
    """A value this small may leave its loop even if it is larger than what it reads."""
    most_table_bytes: int = 1 << 24
    least_table_work: int = 12
    least_table_growth: int = 32
    """So may a *table*: so much work on arrays that are so many times smaller, as no packed weights are."""

    window_stage_work: int = 12
    """What a stage of overlapping windows takes beyond its taps, as it stores its results."""
    widest_window_stage: int = 16
    """Long windows are cut into stages of about so many taps."""
    most_padded_taps: int = 9
    masked_tap_work: int = 4
    """With more taps, loops are not cut at the padding, and each tap takes this much to test for it."""
    fewest_decaying_elements: int = 1 << 10
    """Outside loops, a smaller array loses too little to subnormals to repay compiling tests for them."""

    # Parts of arrays
    sparse_divisor: int = 4
    """An array is computed or written in part if that part is no more than its size divided by this."""
    least_spared_elements: int = 256
    """A smaller array does not repay more code for a part of it."""
    most_read_windows: int = 8
    """An op is computed for at most so many different reads, rather than whole."""
    gathered_element_work: int = 4
    gathered_product_work: int = 8
    """The elements of a whole array that a lone one is worth, and one of a product of two gathered sides."""
    most_spelled_updates: int = 4
    """A read looks through a scatter if no more of its windows can lie at one place."""
    shortest_picked_row: int = 32
    """The sum of a shorter row is as quick as reading the one element that a mask leaves of it."""
    shortest_transposed_column: int = 128
    """A loop that touches so many elements in columns on each trip carries their array transposed."""
    assumed_column_trips: int = 16
    """The trips that such a loop is taken to make, if it does not count them."""

    # Looking ahead in loops
    lookahead_trips: int = 128
    fewest_lookahead_trips: int = 64
    """For how many trips a table is made at most, and the fewest of a loop that repay compiling for one."""
    lookahead_lanes: int = 16
    """A smaller array leaves lanes idle, or waits for each instruction before the next."""
    least_lookahead_work: int = 20
    least_lookahead_share: float = 0.4
    """The work that a table must spare each trip, and the share of the trip's work that all tables must."""

    # The batch as the last axis
    largest_last_batch: int = 512
    """A batch has to fill a vector, but longer rows would crowd each other out of the cache's sets."""
    shortest_plain_row: int = 32
    fewest_shuffling_ops: int = 4
    least_shuffled_share: float = 0.1
    """A program is examined if so many of its ops, with that share of the elements, take shorter rows."""
    shuffled_element_work: float = 0.4
    picked_element_work: float = 2
    transposed_element_work: float = 0.6
    """The instructions for an element of such an op, for a gathered one, and for a transposed one."""
    lane_term_work: float = 0.1
    """Those that a term of a product takes beyond a matrix product's, if vectors run along the batch."""
    most_lane_terms: int = 6
    """With more terms for each element that it reads or writes, it stays a matrix product."""
    assumed_layout_trips: int = 256
    """A loop that does not count is taken to be long, so that no gain outside makes up for a loss in it."""
    least_layout_gain: float = 1.5
    """How many times the estimated gains must outweigh the losses."""

    # Convolutions
    fewest_channels_last: int = 8
    """Fewer channels are not moved last, since they would leave vectors mostly empty."""
    most_gradient_taps: int = 16
    """What would be a filter gradient with so many taps for each place of y is a forward convolution."""
    most_thin_channels: int = 32
    """A convolution between one channel and up to this many counts as thin."""

    # Pairwise folds
    fewest_pairs: int = 1 << 12
    """A smaller array over pairs is stored."""
    fewest_pairs_to_save_memory: int = 1 << 17
    """Where memory is scarce, it must also be much larger than a fold's tiles."""
    shortest_folded_side: int = 32
    fewest_pair_lines: int = 1
    """The shortest kept side."""
    most_streamed_lines: int = 8
    """With so few lines, a fold reads the other side where it lies, and gains only by skipping blocks."""
    most_plain_streamed_lines: int = 8
    """More of them are streamed only along a long side, and if a matrix unit takes all its operands."""
    deepest_pair_product: int = 256
    """The most terms of a product that is remade, and the most columns of one that consumes it."""
    longest_pair_sum: int = 32
    """The same, for a sum of elementwise values, which is unrolled."""
    least_remade_gain: int = 2
    """An array is remade beyond a loop, branch or barrier only if it is this many times its leaves' size."""
    pair_block: int = 64
    """The side of the blocks that may be skipped."""
    fine_pair_block: int = 32
    longest_finely_cut_side: int = 256
    """A CPU takes blocks of that side if neither side is longer, so that a mask hides more of them."""
    most_pair_blocks: int = 512
    """Blocks grow rather than be more along a side, which keeps their table small."""
    wanted_pair_tasks: int = 32
    """With fewer, a side is shared out. That shapes sums, so it must not depend on the number of threads."""
    fewest_part_blocks: int = 16
    """Each share of the folded side has at least so many blocks."""
    fewest_crossed_blocks: int = 8
    """The same for the kept side, which a pass that folds both sides shares out."""
    shortest_streamed_side: int = 1024
    fewest_streamed_row_bytes: int = 0
    fewest_streamed_bytes: int = 0
    """The least length of a streamed side, and the least that it holds at each position and in all."""
    fewest_grid_streamed_pairs: int = 1 << 62
    """On a grid, this takes the place of `fewest_pairs` for a streamed fold."""
    pair_term_work: float = 1.0
    """The work of one term of a product, beside that of elementwise ops."""
    online_softmax_work: int = 20
    pair_input_work: int = 24
    """That of bringing a stored array over pairs into a tile, and of bounding its blocks."""
    pair_storing: int = 12
    """What each fold loses if the pairs are stored."""
    pair_tile_overhead: float = 1.1
    """How much longer products take in small tiles, with a margin for the longer compile."""
    slow_pair_overhead: float = 1
    widest_quick_pass: int = 512
    """A pass takes so many times as long again if its products are too precise for a matrix unit, or if their
    depths and its widest mix come to more than this, which overflows the registers."""
    pair_line_work: int = 28
    """Packing a line and writing its totals take as long as so many of its pairs."""
    negligible_sparing: int = 4
    sparing_worth_twice_the_time: int = 40
    """Both say how many times as many pairs there are as elements of a factor."""

    # Products in scans
    most_thin_trip_rows: int = 128
    """A product with no more rows or terms on each trip of a scan is better made once for all trips."""
    fewest_gathered_trips: int = 8
    fewest_gathered_terms: int = 256
    """The least trips, and multiply-adds on each, that repay it."""
    most_stacked_per_weight: int = 2
    """A product with weights stays in the loop if a trip's rows and results have more elements for each."""
    stack_growth: int = 2
    negligible_stack_bytes: int = 1 << 24
    """The arrays that this adds may take so many times the scan's inputs and outputs, or so many bytes."""

    # Loop tiling, which counts operations on single elements
    fewest_loop_tile_rows: int = 16
    most_loop_tiles: int = 64
    """How a loop's batch is cut. That may shape sums, so it must not depend on the number of threads."""
    fewest_loop_tile_elements: int = 256
    """The least mean size of a tile's arrays. On smaller ones, each op waits for the one before."""
    fewest_tiled_loop_work: int = 1 << 20
    most_tiled_op_work: int = 1 << 20
    """The least work of the whole loop, and the most of one op on a tile. A larger op keeps threads busy."""
    most_repeated_share: float = 0.1
    """The part of a tile's work that may be the same in all tiles."""
    tile_copy_work: int = 10
    """The work that repays bringing one element into the tiles' order, or back."""

    # Row tiling
    caches_per_tiled_array: int = 2
    """An array is worth tiling if it fills a core's cache this many times."""
    tiles_per_cache: int = 16
    """So many tiles of the largest array should fit in that cache."""
    most_tiles_per_cache: int = 256
    """With smaller tiles, the calls cost too much."""
    fewest_tiles: int = 32
    """Enough for many threads. The count shapes partial sums, so it must not depend on how many there are."""
    most_tile_counts: int = 4
    """How many different counts of tiles are tried on one computation."""
    fewest_tile_rows: int = 96
    """With fewer rows in a product's tile, packing a shared right operand for each tile costs too much."""
    fewest_tile_terms: int = 8
    """A reduction across tiles needs so many terms in each."""
    most_body_lanes: int = 64
    """For how many elements at once a body with loops runs. A CPU keeps them on its stack."""

    # Fusion
    storing: int = 0
    """Where arrays do not stay in caches, the work of writing an element and reading it back; else 0."""
    cheap_work: int = 6
    """So little work is repeated in each kernel that needs it, rather than stored."""
    cheap_work_when_small: int = 12
    """The same, for an array that fits in registers."""
    most_thin_rows: int = 32
    """A product with so few rows on one side is bound by reading the other, which it does once."""
    most_decoding_rows: int = 256
    """With up to so many it still packs that side about once, and so gains if the side is compressed."""
    most_decoding_work: int = 64
    """So much work on that other side, such as dequantising, is done as it is read and never stored."""
    most_kernel_work: int = 1200
    """The work at which a kernel stops growing."""
    most_kernel_outputs: int = 8
    most_regroupings: int = 6
    """Of a kernel's reshapes that split or merge a changed index. Each at least doubles the index's size."""
    most_inlined_pieces: int = 4
    """Unless loops can be cut at its seams, a concatenation computes every piece for each element."""
    shortest_cut_piece: int = 16
    """Pieces of a concatenation with fewer consecutive elements share their vectors with other pieces."""
    interleaving: int = 20
    """The work of a pass of its own that interleaves such pieces, once they are stored."""
    longest_scalar_window: int = 4
    """A scatter computes windows this short one element at a time."""
    fewest_stored_scan_elements: int = 1 << 18
    most_scanned_work: int = 64
    """A scan of so many elements reads them from memory if they take more work."""
    shortest_gathered_row: int = 8
    """A gather's rows fill whole lines of memory from this length on."""
    most_costed_producers: int = 128
    """How many ops are searched to estimate the work behind a value."""
    most_traced_producers: int = 64
    """How many are searched to tell whether an update is computed from the array that it goes into."""
    most_regrouped_results: int = 32
    """With more results, an exact fold with a body of the user's own is quick enough from left to right."""
    most_unrolled_taps: int = 25
    """Up to this size, the kernel of overlapping windows spells out each tap."""

    @property
    def for_finding_grid_planes(self) -> "PassCosts":
        """With the lower of a grid's two least sizes."""
        return self._replace(fewest_pairs=min(self.fewest_pairs, self.fewest_grid_streamed_pairs))
