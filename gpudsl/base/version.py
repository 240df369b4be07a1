"""The package's version. It is in the source, since a plain checkout has no metadata."""

VERSION = "0.1.0"
