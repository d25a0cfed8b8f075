"""Tuning of the schedules for CPUs."""

from typing import NamedTuple


class SimdCosts(NamedTuple):
    """Work, costs and budgets count vector instructions, unless a field says otherwise."""

    # Tasks
    task_work: int = 1 << 13
    """The least work that is worth a task of its own."""
    fewest_tasks: int = 4
    most_tasks: int = 256
    """Work that is worth fewer tasks stays on one thread, and no work is cut into more."""
    task_growth: float = 0.7
    """The number of tasks is a power of two that grows as this power of the work, so tasks grow too."""
    tasks_per_thread: int = 8
    """The most tasks for each thread, where the cuts do not affect the result."""
    scratch_stagger_lines: int = 4
    """The gap after scratch of a whole number of pages, so that the next takes other cache sets."""

    # Loop nests
    cut_budget: int = 400
    cut_growth: int = 3
    """Cutting a nest's ranges may grow it to this budget, or by this factor if that is more."""
    least_interior_share: float = 0.6
    """Where all cuts would take more, a range with more than this share of its axis is still cut out."""
    outer_cut_divisor: int = 4
    """Outer loops get the budget divided by this, as the innermost gains most from a cut."""
    most_unrolled_trips: int = 8
    unroll_budget: int = 160
    """A nest within both limits is emitted with no loops."""

    # The choice of vectors
    most_value_registers: int = 4
    """The most registers that one value may span; a power of two."""
    registers_per_widest_op: int = 3
    """A body spans that many if the target has this many registers for each of its instructions."""
    least_interleaved_work: int = 1 << 20
    cheapest_interleaved_op: int = 15
    shortest_interleaved_body: int = 64
    interleaving_budget: int = 1600
    """A map with so much work, and so dear an op or body, spans as many as keep it within the budget."""
    least_chained_work: int = 1 << 12
    chaining_budget: int = 800
    """Less work has this budget if the body has several such ops, as its trips then hardly overlap at all."""
    shortest_irregular_body: int = 400
    """Strided or gathered reads are interleaved only in a body with such an op, or in one this long."""
    shortest_skipped_arm: int = 48
    """An operand of a select that takes this much is computed only for the vectors that need it."""
    dearest_narrow_op: int = 2
    """An op that costs more is taken to widen 8- and 16-bit types to 32 bits."""
    invariant_cost: float = 0.2
    """What a node that is the same in all lanes adds to each trip."""
    shuffled_access_cost: int = 2
    """The cost of a load or store together with the shuffle that it needs."""
    gathered_lane_cost: int = 2
    scattered_lane_cost: int = 4
    """The costs of loading and of storing one lane at a computed offset."""
    index_division_cost: int = 2
    """The cost of each division in a gather's offsets."""
    most_table_registers: int = 4
    """A table of up to this many registers is looked up in them, rather than gathered from."""
    transpose_cost: int = 5
    """The cost of one register of a read that is transposed in tiles."""
    shortest_transposed_side: int = 4
    longest_transposed_side: int = 16
    """The bounds on the sides of such a tile, in elements. The longest is a power of two."""

    # Reductions
    ordered_fold_registers: int = 4
    """The registers that a trip of an ordered fold reads. Its last joins cost the same for any number."""
    streamed_rows: int = 8
    """The rows that a sweep across wide columns reads side by side; prefetchers follow that many streams."""
    shortest_streamed_column: int = 64
    streamed_l1_fills: int = 2
    """Columns are read so only if they are that long, and as 32-bit elements would fill L1 more often."""
    enough_reduction_tasks: int = 16
    """With this many independent rows or groups of columns, no reduction is split."""
    fewest_part_trips: int = 32
    """The fewest terms that one accumulator takes in each part of a split reduction."""
    costly_epilogue: int = 16
    costly_epilogue_rows: int = 8
    """A dearer epilogue, of at least so many rows, is vectorised in a sweep of its own."""
    row_epilogue_cost: int = 8
    """The most that an epilogue is therefore taken to cost for each row."""
    fewest_flushed_terms: int = 1024
    """A product with fewer terms in all would take longer to avoid subnormals than to run."""
    shortest_flushed_sum: int = 8
    """Shorter sums do not repay a sweep that keeps their epilogue apart from a flushing thread."""

    # Scans, scatters, sorts and Fourier transforms
    scan_round_cost: int = 3
    """The cost of one doubling of the distance in a scan within a vector."""
    scatter_update_work: int = 8
    """The work of one update, apart from its window."""
    owned_window_work: int = 16
    """Threads that each own some targets all read every index, which pays for windows of this much work."""
    updates_per_copied_element: int = 8
    most_target_copies: int = 16
    """With so many updates whose order is of no account, each thread updates its own copy of the target."""
    sort_element_work: int = 16
    """The work of sorting, for each element."""
    most_ranked_registers: int = 4
    """Rows of up to this many registers are sorted by counting the elements that precede each."""
    longest_ranked_row: int = 10
    """Longer rows are too, that many registers at a time, if they fill no more registers than this."""
    most_selected_share: float = 0.7
    """The first elements of a row are selected before they are sorted, if they are no more of it."""
    selection_element_work: float = 1.0
    selection_row_work: int = 1000
    """The work of selecting, for each element and for each row."""
    extraction_vector_work: int = 3
    extraction_round_work: int = 30
    """The work of finding just the next element, for each vector of the row and for joining the lanes."""
    groups_per_selected: int = 4
    fewest_selection_groups: int = 64
    """A selection takes its bound from the minima of so many groups of elements."""
    selection_part: int = 1 << 15
    shortest_part_per_selected: int = 16
    """A long row is selected from in parts that stay in cache, unless they would then yield too much."""
    shortest_radix_row: int = 32
    """Shorter rows that are not ranked are merge sorted."""
    fourier_copy_work: int = 20
    fourier_pass_work: int = 10
    """The work for each term of a transform: to load and store it, and in each pass."""

    # Register tiles
    most_tile_rows: int = 8
    """Each row of the left operand takes an address register."""
    most_tile_vectors: int = 4
    """The width of the widest tile."""
    multiply_adds_per_cycle: int = 2
    loads_per_cycle: int = 2
    """What the processor can issue."""
    multiply_add_cycles: int = 4
    """The latency of a multiply-add."""
    integer_multiply_add_cycles: float = 1.5
    """The time between two multiply-adds of vectors of integers."""
    tile_set_up_cycles: int = 300
    """What it takes to begin and end the use of a unit's own registers."""
    sign_flip_rows: int = 3
    """The rows of a product that correcting for a flipped sign is worth."""
    l2_vector_cycles: float = 1.5
    """The cycles in which one vector of the right operand streams in from L2."""
    load_slack_cycles: float = 0.5
    term_overhead_cycles: float = 0.2
    """What each term of a tile takes beyond its loads, and beyond whatever bounds it."""
    tile_tolerance: float = 1.035
    """The most usual tile within this factor of the fastest is taken, so that products share code."""
    longest_prefetched_stride: int = 2048
    prefetch_terms: int = 16
    """Hardware follows strides of up to so many bytes. Longer ones are prefetched this many terms ahead."""

    # Products
    tiny_product_results: int = 16
    tiny_product_terms: int = 256
    """A product with no more results, or no more terms in all, is a reduction."""
    blocks_in_l2: int = 2
    """A block of the right operand may take L2 divided by this."""
    strip_rows: int = 48
    """The rows in a strip; best a multiple of the usual tile heights and of every vector's lanes."""
    shallow_block_bytes: int = 1024
    """Strips are twice as high if a block of the sum takes no more of each row."""
    depth_bytes: int = 2048
    """How much of a packed row one block of the sum takes; rows used in place take twice that."""
    depth_slack: float = 1.125
    """The factor by which a block may be deeper, to spare another block."""
    depth_granule: int = 16
    """Blocks of the sum start at multiples of this many terms."""
    compact_row_vectors: int = 4
    """Rows that lie at most this many vectors apart need no packing or padding to share the cache."""
    few_product_rows: int = 16
    """So few rows use each element of the right operand too seldom to repay packing it."""
    most_lhs_packings: int = 2
    """With more panels, a small left operand is packed once for all of them."""
    packed_lhs_l2s: int = 2
    """It counts as small if it fills L2 at most so many times."""
    most_passes_in_place: int = 3
    """With more blocks of the sum, a thread's part of the result is summed in scratch if it fits."""
    fewest_masked_terms: int = 128
    """A block with so many terms repays asking whether a mask after the product hides all its results."""
    most_packed_growth: float = 1.25
    """Weights are packed beforehand only if padding and widening make them at most so much larger."""
    fewest_packing_rows: int = 4
    most_elements_for_fewer_rows: int = 1 << 16
    """With fewer rows, larger weights are best streamed as they are."""
    cached_weight_l2s: int = 4
    """The weights of a loop are packed before it all the same if they fill L2 at most so many times."""
    in_place_cost: int = 4
    packing_cost: int = 14
    """The multiply-adds that an operand's element is worth, if it is used in place and if it is packed."""
    most_fetched_line_cycles: int = 256
    """The right operand is fetched a block ahead if each of its lines is multiplied in fewer cycles."""
    fetched_blocks_in_l2: int = 6
    shallowest_fetched_cells: int = 64
    """Its blocks then take L2 divided by this, and may be as shallow as this if there are few rows."""
    fetching_cost: int = 40
    """The multiply-adds that waiting for one cell of it is worth."""
    fetch_interval_cycles: int = 300
    longest_fetch_burst: int = 16
    """How often a microkernel fetches, and the most lines at a time."""
    units_per_thread: int = 4
    """The most units of work that a product's or convolution's rows are cut into for each thread."""
    late_thread_units: float = 0.1
    """The part of one unit for which a late thread holds up the rest."""
    largest_split_result: int = 1 << 15
    """A result of more elements has enough tasks without splitting its sums."""
    most_splits: int = 8
    fewest_split_blocks: int = 2
    """The most parts that a product's sums are split into, and the fewest blocks of terms in each."""

    # Thin products
    costly_decoding: int = 20
    most_costly_thin_rows: int = 16
    """A thin product may have a row for each register, or so many if its large operand takes more work."""
    most_thin_rows_beside_units: int = 8
    """The same, if packing would suit the operand to a matrix unit."""
    most_plain_thin_rows: int = 8
    """The same, if columns are neighbours and cheap to decode. With more rows, a large operand is packed."""
    thin_terms_per_row: int = 8
    """With fewer terms, passing the sums through scratch costs too much."""
    smallest_thin_operand: int = 1 << 13
    """So it does to start three sweeps for fewer elements."""
    most_folded_vectors: int = 4
    """Sums this short are thin even for one plain row, since several then join their lanes at once."""
    thin_byte_work: float = 0.3
    """The work that takes as long as one byte of the large operand does to arrive."""
    most_thin_decoding: int = 6
    """The most that decoding a vector of it is taken to cost."""
    thin_trip_cost: int = 4
    """What a trip of a tile's loop takes for counting and prefetching."""
    spare_thin_registers: int = 3
    """The registers that a tile leaves for decoding."""
    fewest_thin_streams: int = 16
    most_thin_streams: int = 32
    """The terms that are read together if columns are neighbours. The most are for several tiles of rows."""
    thin_runs: int = 8
    """Or how many distant runs of terms are, if memory is the bound."""
    uneven_run_bytes: int = 256
    """The least that each result must read if runs do not divide the columns, as its sum is then gathered."""
    run_prefetch_bytes: int = 512
    """How far ahead each distant run is fetched."""
    fewest_streamed_part_trips: int = 128
    """The fewest terms in each part of such a sum, whose join then takes little time beside the reading."""
    widest_thin_panel: int = 4096
    shortest_thin_run: int = 4096
    """The most columns that a task then takes, and the fewest bytes that threads cut a row into."""
    fewest_thin_vectors: int = 32
    """The shortest block, if terms are neighbours. The lanes of each block's sums have to be joined."""
    thin_prefetch_bytes: int = 4096
    """About how much of the large operand is on its way at any time."""

    # Convolutions
    fewest_direct_rows: int = 4
    """With fewer rows, a matrix product beats a direct convolution."""
    most_padding_growth: int = 2
    """So it does if a padded copy would outgrow the source and its patches together by more."""
    direct_block_terms: int = 384
    direct_block_rows: int = 256
    """The size of a block of a direct convolution."""
    spread_block_terms: int = 128
    """Its terms, if each lies in another line of the cache."""
    fewest_direct_block_rows: int = 48
    """A block has no fewer rows, even if their sums then overflow L1."""
    few_columns: int = 4
    many_summed_channels: int = 16
    """With no more columns and no fewer channels to sum, vectors run along those channels."""
    few_planes: int = 4
    """Channels up to this many are read where they are; more would crowd each other out of the cache."""
    padding_work: int = 3
    """The work of making one vector of a padded copy."""
    most_unrolled_taps: int = 49
    most_taps_saving_memory: int = 25
    """A depthwise convolution with more taps loops over them. The second is for targets that save memory."""
    most_taps_across_groups: int = 9
    """The same, if its groups are neighbours and fill the widest values, which then share each tap's test."""
    fewest_winograd_channels: int = 64
    fewest_winograd_tiles: int = 32
    """With fewer channels the tiles' transforms cost more than they save; with fewer tiles, the filter's."""
    least_winograd_fill: float = 0.6
    """The least share of the tiles' points that must lie inside the result."""

    # Products on targets that save memory. Costs count instructions of any kind.
    most_in_place_scratch_bytes: int = 2560
    """The most that a block's sums and its copies of operands take together."""
    most_sums: int = 6
    """The registers for a tile's sums."""
    most_sums_beside_words: int = 4
    """The same, if a unit's operands take ordinary registers too."""
    most_float_sums: int = 12
    """The same for scalar floats, which share their registers with no address."""
    most_unrolled_products: int = 32
    load_reach_bytes: int = 128
    """How often one trip of the innermost loop may run the unit, and how far it may move along an operand."""
    loop_trip_cost: int = 3
    block_call_cost: int = 40
    """What a trip of a loop takes beyond its body, and a block beyond its tiles."""
    panel_copy_bytes: int = 16
    panel_run_cost: int = 12
    """How much a plain copy moves at a time, and what it takes to find and start each run of elements."""
    most_taps_in_place: int = 9
    fewest_copied_groups: int = 8
    """A depthwise convolution with more taps, and with so many groups, multiplies copies of its windows."""
    in_place_tolerance: float = 1.02
    """The plan with the least scratch is taken among those within this factor of the fastest."""

    # Pairwise folds
    pair_tile_lines: int = 64
    pair_tile_steps: int = 64
    """The sides of a tile of pairs, several of which must fit in the first cache. They are powers of two."""
    unrolled_pair_steps: int = 2
