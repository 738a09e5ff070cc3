# A crawl, filtered and deduplicated in FineWeb's manner. docs/recipes.md says where this departs from FineWeb.
#   shardmill run fineweb.yaml --set crawl=FOLDER --set out=FOLDER
variables:
  crawl: crawl
  out: fineweb
  tokenizer: openai-community/gpt2
steps:
  - tokenize ${crawl} --tokenizer ${tokenizer} --out ${out}
  - annotate ${out} --signals --language
  - dedup ${out} --threshold 0.75
  - select ${out} --name clean --where
    "language = 'en' and language_score >= 0.65 and passes_gopher and passes_c4 and passes_fineweb and not duplicate"
