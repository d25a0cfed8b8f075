"""The release, for the files and devices that name it."""

VERSION = "0.1.0"
