"""From the files that people have to packed rows: readers, records, pipeline, packing."""
