"""Tuning of how backends join kernels into a program."""

from typing import NamedTuple


class StepCosts(NamedTuple):
    """Each group of fields has one base of backends as its reader, and defaults that suit its devices."""

    # One native function. LLVM's time grows faster than a function does.
    function_size: int = 1000
    """About the most instructions in a function that runs steps. More steps are cut into several."""
    inlined_instructions: int = 6000
    """How many a loop takes from its kernels, in a program that is short or can have no tables."""
    call_work: int = 24
    """The vector instructions that take as long as a call of a kernel."""
    gain_per_inlined_instruction: float = 4e-5
    """The part of a trip that each instruction has to save, in any other program."""
    long_trip_steps: int = 256
    """A longer trip is judged by so many of its steps."""
    quick_loop_call_share: float = 0.1
    """A loop is quick if calling all its kernels would take this part of a trip."""
    short_program_steps: int = 40
    """With no more steps, the code that walks a table takes longer to compile than their calls."""
    fewest_tabled_steps: int = 3
    fewest_tabled_steps_when_quick: int = 32
    """A table takes at least so many steps in a row. It is a little slower, which a quick loop would feel."""
    most_table_symbols: int = 256
    """A table ends once it names so many kernels and constants, whose addresses its caller passes."""
    brief_work: int = 300
    """Vector instructions that even unoptimised code runs in less time than a call from Python takes."""
    cold_share: float = 0.01
    """The part of a program's work that may be left unoptimised, to compile sooner."""
    cold_call_share: float = 1 / 8
    """The part of what remains of that which one call may take."""
    tile_tasks_per_thread: int = 16

    # Calls that stay calls
    call_ops: int = 32
    """A callee's first so many ops count as free to copy, since a call would take as long to compile."""
    least_inlining_growth: int = 1 << 10
    most_inlining_growth: int = 1 << 16
    """The ops that the copies of any callee may add, and the further ops if much is at stake."""
    wide_call_share: float = 1 / 8
    heavy_op_elements: int = 1 << 13
    """Much is if this part of its elements cross the call, and it runs in a loop or has so many an op."""

    # Independent kernels that run together. Work counts vector instructions.
    fork_work: int = 1 << 12
    """What it takes to start and join the threads."""
    moved_vector_work: int = 4
    """What it takes to bring one vector of a temporary from another thread's cache."""
    strand_work: int = 1 << 15
    """Kernels that depend on one another stay in one task up to this work."""
    filling_tasks_per_thread: int = 2
    """A kernel with so many tasks needs no others beside it, and keeps its place in the program."""
    shares_per_thread: int = 4
    """The most tasks, for each thread, that the serial kernels of one round are dealt into."""
    most_reordered_steps: int = 256
    """Kernels are reordered among so many neighbours, or as many as fill the threads' caches."""
    least_round_gain: float = 0.03
    """The part of their time that strands must save to share a round."""
    least_reordering_gain: float = 0.01
    """The part of their time that consecutive kernels must save, or else they keep their order."""

    # Launches on a grid
    largest_group: int = 256
    most_merged_points: int = 1 << 12
    """One group does this much in less time than a launch takes, so such steps share a kernel."""
    most_merged_steps: int = 24
    most_points_in_loop: int = 1 << 15
    """A loop in a kernel saves every launch of every trip, so some of its steps may be this large."""
    most_mean_points_in_loop: int = 1 << 13
    """With more in the average step, launches that use the whole device are faster."""
    most_steps_in_loop: int = 400
    most_serial_points: int = 16
    """Up to this, one item is faster than many, for it needs no barriers and keeps arrays in registers."""
    largest_private_bytes: int = 256
    """The size of the largest array that such an item keeps to itself."""
    merged_points_per_item: int = 4
    smallest_merged_group: int = 32
    most_oversize: int = 8
    oversize_bytes: int = 1 << 16
    """A temporary takes no allocation that has more than both this and `most_oversize` times its size."""

    # Passes for a grid
    most_chained_fusions: int = 8
    most_chained_operands: int = 32
    permuted_update_depth: int = 3
    """Of the ops that compute a sorted scatter's update, so many in a row are repeated in the new order."""

    # Parts for a device that has only some ops
    transfer_latency_bytes: int = 16 << 10
    """Starting a transfer costs as much as moving this much."""
    assumed_trips: int = 8
    """How often a transfer in a loop is taken to run."""
