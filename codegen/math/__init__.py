"""Math functions on f32 and f64, and narrow float formats, written in the kernel IR.

Every function takes values of any number of lanes, calls no library, and gives a lane the same bits
whatever its neighbours hold. docs/measurements.md has their measured errors.
"""
