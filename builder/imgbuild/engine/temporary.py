from imgbuild.engine.jobs import remove_abandoned_tags, temporary_build, temporary_tag

__all__ = ["remove_abandoned_tags", "temporary_build", "temporary_tag"]
