"""A request whose answer is in its prompt."""

SMOLLM2 = ["task=generate", "model=smollm2-135m", "device=cpu"]
PASSAGE = (
    "The lighthouse keeper climbed the stairs every evening before sunset. He cleaned the lens, "
    "trimmed the wick and wrote the weather in a heavy green book. On stormy nights the fishing "
    "boats steered by his lamp, past the rocks and into the quiet harbour. In the morning the "
    "crews left a basket of herring at his door, and he made soup for the children who came to "
    "hear about the ships that he had seen."
)
REPEAT_REQUEST = {
    "messages": [{"role": "user", "content": f"Repeat this passage word for word:\n\n{PASSAGE}"}]
}
