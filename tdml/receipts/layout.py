"""The names in a fetched folder."""

MODEL_FILE, RECEIPT_FILE, EVIDENCE_FOLDER = "model.safetensors", "receipt.json", "evidence"
ATTACHMENT_FILE, ADAPTER_FILE = "attachment.json", "adapter_model.safetensors"
