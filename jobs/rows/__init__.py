"""What `tokenize`, `sft` and `records` share: each turns input rows into stored rows by a `Recipe`."""
