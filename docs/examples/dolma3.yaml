# A crawl, ranked by quality within each topic and upsampled in Dolma 3's manner. docs/recipes.md says where this
# departs from Dolma 3. It takes two classifiers of yours, each a fastText file or a transformers model.
#   shardmill run dolma3.yaml --set crawl=FOLDER --set quality=MODEL --set good=LABEL --set topics=MODEL
variables:
  crawl: crawl
  out: dolma3
  tokenizer: openai-community/gpt2
  quality:  # the model that scores a text
  good:     # its label for good text
  topics:   # the model that gives a text its topic
steps:
  - tokenize ${crawl} --tokenizer ${tokenizer} --out ${out}
  - annotate ${out} --signals --language
  - dedup ${out}
  - dedup ${out} --spans --min-tokens 120
  - select ${out} --name clean --where
    "language = 'en' and language_score >= 0.65 and passes_gopher and not duplicate and repeated < 0.5"

  # The models see only the rows that are left.
  - annotate ${out} --split clean --model ${quality} --label ${good} --name quality
  - annotate ${out} --split clean --model ${topics} --best-label --name topic
  - annotate ${out} --split clean --percentile quality --per topic

  # Drop the worst 40% of each topic. Give the rest from one copy up to seven, along a rising curve.
  - select ${out} --name upsampled --split clean --where "quality_percentile >= 40"
    --repeats "1 + 6 * pow((quality_percentile - 40) / 60, 4)"
