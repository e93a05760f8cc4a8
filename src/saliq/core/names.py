"""Names of the files that saliq reads and writes in a model's folder."""

CONFIG_FILE = "config.json"
# In the config, the file that transformers is to load weights from. A text there makes it stop.
STOP_KEY = "transformers_weights"
INDEX_FILE = "model.safetensors.index.json"
CARD_FILE = "README.md"
MODELFILE = "Modelfile"  # Ollama's
REPORT_FILE = "saliq-report.json"
RECORD_FILE = "saliq-conversion.json"
PAGE_FILE = "saliq-report.html"
UNFINISHED_FOLDER = "saliq-unfinished"
# Left by file systems and desktops in folders that people would call empty.
LITTER = {"lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}
# Encoded as safetensors, but under a name that no loader takes for a shard of the weights.
SCALES_FILE = "saliq-scales.tensors"
PROJECTOR_FILE = "mmproj.gguf"
