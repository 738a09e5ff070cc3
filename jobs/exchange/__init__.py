"""`export` and `import`: to and from other tools' formats."""
