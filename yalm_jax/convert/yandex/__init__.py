"""Yandex's release of YaLM-100B."""
