"""Keys and values that are kept between the steps of decoding, one file for each kind."""
