"""Tuning of the schedules for grids."""

from typing import NamedTuple


class GridCosts(NamedTuple):
    """Costs count the scalar instructions of one work item."""

    # Memory accesses
    most_narrow_lanes: int = 8
    most_wide_lanes: int = 4
    """The points that an item takes at once, if elements have up to two bytes and if more; powers of two."""
    most_unrolled_cost: int = 2400
    """What all of an item's lanes, and its unrolled trips, may cost together."""
    most_early_reads: int = 6
    """Elementwise work starts so many wide loads before it computes anything."""
    fills_for_lanes: int = 2
    """Items take several points only if the points would fill the machine this many times."""
    few_groups: int = 16
    """Points that fill fewer groups repay neither lanes nor transposed tiles."""
    coalesced_items: int = 32
    """How many neighbouring items should read neighbouring memory; a power of two."""
    longest_near_stride: int = 8
    varying_stride: int = 4
    """The longest stride, in elements, that counts as contiguous at all, and what a varying one counts as."""
    contiguity_tolerance: float = 0.9
    """An axis with this share of another's contiguity is as good."""
    transposed_side: int = 32
    shortest_transposed_side: int = 16
    """The side of the tiles in which reads are transposed, and the least extent and stride that take them."""

    # Reductions and scans
    team_radix: int = 16
    """How many values an item reads from shared memory between two barriers; a power of two above 1."""
    shortest_team_row: int = 16
    """Shorter rows are each reduced by one item."""
    fewest_row_steps: int = 2
    fewest_column_steps: int = 4
    """The fewest steps for each member of a team, along rows and down columns."""
    fewest_parts: int = 3
    fewest_part_trips: int = 16
    """Splitting sums takes another sweep, so it needs that many parts of this many steps for each item."""
    most_unrolled_trips: int = 9
    """A large array's windows of up to this many steps are unrolled."""
    longest_serial_scan: int = 8
    largest_scan_team: int = 32
    """One item scans a row of up to that length. Longer ones get a team of up to this power of two."""
    fewest_chunks: int = 4
    fewest_chunk_trips: int = 8
    """A scan in chunks reads all twice, so it needs that many chunks of this many trips."""

    # Row chains
    shortest_chained_row: int = 8
    """Shorter rows are not chained."""
    usual_chain_elements: int = 8
    most_chain_elements: int = 32
    """How many elements of its row an item holds once the machine is full, and at most."""
    most_chain_cost: int = 6000
    """What an item's share of a chain may cost."""

    # Products
    shortest_product_side: int = 8
    fewest_product_terms: int = 1 << 16
    """Thinner and smaller products are plain reductions."""
    product_group_sizes: tuple[int, ...] = (64, 128, 256)
    """So are all products, unless groups have one of these sizes."""
    product_item_weight: int = 4
    """How many plain items one item of a product is worth in keeping the machine busy."""
    item_sides: tuple[int, int, int] = (8, 4, 2)
    """The side of an item's square of 32-bit sums: at most, then as far as it shrinks to fill the machine
    before the terms are split, and after. All are powers of two."""
    product_run: int = 4
    """An item's rows, and its columns, come in runs of this many neighbours; a power of two."""
    tile_depth: int = 16
    largest_tile_depth: int = 8
    """The terms in a tile of the operands, and in one whose items have the largest side; powers of two."""
    shallowest_product_part: int = 128
    """The fewest terms in each part of a split product."""
    split_product_fills: int = 2
    """The parts of a split product may fill the machine this many times."""

    # Products on a matrix unit
    longest_unit_tile: int = 256
    most_unit_sums: int = 128
    """The longest side of a group's tile of sums, and the most that an item holds of it; powers of two."""
    most_paired_sums: int = 64
    """With no more in an item, two groups fit one processor, where each works while the other waits."""
    unit_item_weight: int = 4
    """How many plain items one is worth in keeping the machine busy, if its group is not paired."""
    shortest_unit_tile: int = 64
    shallowest_unit_part: int = 512
    """To fill the machine, terms are split into parts of at least so many, and then sides shrink to that."""

    # Products with few columns, of which the left operand is read once
    most_thin_columns: int = 16
    most_plain_columns: int = 8
    """The most columns that such a product has with a matrix unit, and without one."""
    shortest_thin_side: int = 32
    """The fewest rows, and the fewest terms."""
    thin_item_weight: int = 2
    """How many plain items one of its items is worth in keeping memory busy."""
    thin_item_rows: int = 4
    longest_thin_run: int = 8
    """The most rows of an item, if the operand's terms are neighbours in memory and if its rows are."""
    thin_item_bytes: int = 128
    most_thin_loads: int = 32
    most_thin_products: int = 256
    most_thin_cost: int = 4800
    """An item reads so much in one step, but with no more loads, plain multiply-adds, or work on it."""
    shortest_thin_piece: int = 64
    """The fewest neighbouring bytes that a subgroup reads."""
    largest_brief_operand: int = 1 << 23
    most_brief_trips: int = 4
    """So many bytes take little longer than a launch. They get pieces of half that length, and one sweep if
    that has no more trips."""
    most_unsplit_trips: int = 8
    """Any product whose groups fill half of the machine gets one sweep, if that has no more trips."""
    largest_thin_vector_product: int = 1 << 23
    """With one column and more bytes, a plain reduction is as fast."""

    # Pairwise folds
    longest_pair_tile: int = 64
    pair_item_side: int = 4
    """The most columns in a group's tile, and without a unit its most lines and an item's; powers of two."""
    most_pair_sums: int = 64
    """An item takes fewer lines if it would hold more of the mixes' totals."""
    pair_tile_loads: int = 4
    """How many loads an item has under way as it fills a tile; a power of two."""
    pair_subgroups: int = 4
    most_pair_fragments: int = 2
    """On a unit, the subgroups in a group, and the most fragments along the lines of each; powers of two."""
    most_pair_registers: int = 208
    """An item may use so many for sums and operands, which leaves the rest for addresses and terms."""
    most_pair_step_cost: int = 1200
    """What the scores and terms of an item's pairs may cost in one step."""
    cached_pair_elements: int = 1 << 23
    """So many elements of the folded side's operands stay in the cache that all groups share."""
    processor_registers: int = 1 << 16
    most_async_registers: int = 248
    spare_async_registers: int = 32
    """On an asynchronous unit, the most registers of an item, and those of them for addresses and terms."""

    # Pairwise folds with few lines
    streamed_group_size: int = 128
    most_streamed_loads: int = 16
    most_streamed_pairs: int = 8
    """The items in a group, and the most loads that each has under way and pairs that it takes in a step."""
    resident_streams: int = 4
    most_held_words: int = 48
    """So many such groups fit one processor, if an item keeps no more in registers from step to step."""
    streamed_item_weight: int = 2
    """How many plain items one is worth in keeping memory busy."""
    stream_starting_steps: int = 1
    stream_joining_steps: int = 1
    splits_joined_in_step: int = 64
    """A group's start and end take as long as so many of its steps, and so does a sweep that joins splits."""

    # Launches that overlap
    fewest_filling_groups: int = 128
    most_admitting_groups: int = 1024
    """A kernel lets the next one start at once if it has fewer groups than the first, after its own wait
    if it has up to the second, and otherwise as it ends."""
    most_streaming_columns: int = 64
    fewest_prefetched_bytes: int = 1 << 19
    most_prefetched_bytes: int = 1 << 23
    """While it waits, a product of so few columns prefetches an array of at least that size, this far."""

    # Scatters
    most_unsorted_updates: int = 32
    """A sequence of up to this many updates is never sorted by target."""
    unsorted_item_weight: int = 8
    least_parallel_items: int = 128
    """Nor are sequences that, times that weight, fill the machine, which counts as at least this large."""
    most_brief_updates: int = 128
    columns_per_row: int = 32
    """With more updates than that, so many columns that share their indices count as one sequence."""
    long_run: int = 64
    """From this many updates of one element on, they are loaded in batches. If the body is associative, items
    join stretches of this many, and then of this many such totals."""
    most_last_stretches: int = 1024
    """That goes on until an element has no more totals than this."""
    fewest_updates_for_long_runs: int = 512
    """With fewer updates no run is long enough to pay for a kernel of its own."""
    most_batch_loads: int = 64
    most_batch_cost: int = 1000
    most_joined_in_batch: int = 16
    """The limits of such a batch, and the most that it takes of a stretch."""
    widest_atomic_window: int = 16
    """Wider updates repay a sort."""
    widest_tallied_window: int = 4
    fewest_tallied_updates: int = 1 << 16
    most_elements_per_update: int = 4
    """Scratch for each element pays if the updates are so narrow and so many, and the elements so few."""
    most_atomic_slots: int = 4096
    """A group joins the updates of up to so many elements in shared memory; a power of two."""
    atomic_fills: int = 2
    fewest_atomic_trips: int = 8
    atomic_batch: int = 4
    """Items fill the machine at most so often, make at least so many updates, and load so many at once."""

    # Sorts
    longest_bitonic_tile: int = 4096
    """The most entries that a group sorts in shared memory; a power of two."""
    most_radix_entries: int = 16
    """The most entries that an item moves in a round of a radix sort; a power of two."""
    short_sort_groups: int = 16
    """The network beats a radix sort on rows of up to so many groups, or on so many in all for each round."""
    shortest_narrowed_row: int = 256
    least_narrowing: int = 16
    """From a row that long, of which no more than one in so many is wanted, only some blocks are sorted."""

    # Steps that share a kernel of one group
    largest_merged_group: int = 512
    """Such a group has a processor to itself, so it may be larger than the others, if the device allows."""
