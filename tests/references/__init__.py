"""Float64 NumPy references, written from the definitions and not from the package.

A reference takes a nest of weights `w` (see `compare.variables_of`) and knows nothing of padding,
packed documents or caches: `compare.each_document` hands it one bare sequence at a time.
"""
