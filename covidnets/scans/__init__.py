"""Files to slices: finding, splitting and decoding what scanners and converters write."""
