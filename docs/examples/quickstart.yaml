variables: {corpus: corpus, out: gpt2}
steps:
  - tokenize ${corpus} --tokenizer openai-community/gpt2 --out ${out}
  - annotate ${out} --signals --language
  - dedup ${out}
  - select ${out} --name unique --where "not duplicate and length > 16"
  - select ${out} --name prose --where "language = 'en' and passes_gopher and not duplicate"
