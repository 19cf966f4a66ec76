"""Migrations of stored formats. Each function updates a file's contents, in memory, by one format number."""

from pathlib import Path

from embedfit.utils.serialization import Json


def migrate_run_state_1(state: Json) -> None:
    """Pin the behavior of release 0.1.0: role prompts by default, no model usage settings, and splits by count."""
    identity = state["identity"]
    if identity.get("role_prompts"):
        del identity["role_prompts"]
    if identity["command"] == "convert":
        del identity["protect"]
    for name in ("device", "memory_tokens", "bfloat16_steps"):
        identity.pop(name, None)
    state["resolved"] |= {"plain_usage": True, "bfloat16_steps": False, "standardise": False, "carve": "count"}
    state["outdated_phases"] = ["bm25"]  # its terms differed outside English


def migrate_run_state_2(state: Json) -> None:
    _rename_hash_split(state["resolved"])
    state["outdated_phases"] = [*state.get("outdated_phases", []), "hybrid"]


def migrate_receipt_1(receipt: Json) -> None:
    """Convert `retrievers` to `systems`. A system whose ranking algorithm has changed since gets no record."""
    settings = receipt["settings"]
    if receipt.get("reading_rules", 1) == 1:
        settings["carve"] = "count"
    _rename_hash_split(settings)
    receipt["systems"] = None if "retrievers" not in receipt else {}  # 0.1.0 stored only the models
    for name, retriever in receipt.get("retrievers", {}).items():
        dense_retriever = (retriever.get("parts") or [retriever])[0]
        record = {"model": dense_retriever.get("model"), "document_model": dense_retriever.get("documents")}
        weights = retriever.get("weights")
        match retriever["kind"]:
            case "dense":
                pass
            case "bm25" if "language" in retriever:
                pass
            case "fusion" if weights:
                record["fuse"] = True
            case "hybrid" if weights[0] > 0:
                record |= {"hybrid": True, "dense_classifier": True}
            case "smaller" if retriever.get("storage") != "binary":
                record |= {
                    "dimensions": retriever.get("dimensions"),
                    "storage": retriever.get("storage", "float32"),
                }
            case _:
                continue
        receipt["systems"][name] = record


def migrate_recipe_1(recipe: Json) -> None:
    if "anchor" in recipe:  # a recipe for `convert`
        recipe.setdefault("standardise", False)
    else:
        recipe.setdefault("carve", "count")


def migrate_recipe_2(recipe: Json) -> None:
    _rename_hash_split(recipe)


def migrate_index_manifest_1(manifest: Json) -> None:
    manifest["model_revision"] = manifest["settings"]["revision"]
    manifest["settings"]["plain_usage"] = True


def migrate_model_settings_1(directory: Path, settings: Json) -> None:
    """Read `supervised` from the model card, where format 1 recorded it. Exports and adapters have no card."""
    card_path = directory / "README.md"
    settings["supervised"] = b"**supervised**" in card_path.read_bytes() if card_path.exists() else None


def _rename_hash_split(settings: Json) -> None:
    """Rename the `carve` value `hash` of release 0.2.0 to `sorted-hash`, which splits in the same way."""
    if settings.get("carve") == "hash":
        settings["carve"] = "sorted-hash"
