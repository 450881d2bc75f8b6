"""From a model's files to its description, with the family that builds it."""

from tokenloom.core.errors import ModelError
from tokenloom.loading.config_fields import ConfigAttributes, transformers_config
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.description import ModelDescription
from tokenloom.models.families import built_in_family, plugin_family


def describe_model(files: ConfigFiles) -> ModelDescription:
    """A plug-in gets transformers' config object. A built-in family gets that object's attributes, which spares its
    start the import of transformers. Any other model takes the generic path."""
    if files.options.model_impl != "transformers":
        if (plugin := plugin_family(files.architecture)) is not None:
            return ModelDescription.of(files, transformers_config(files.raw, files.model, files.overridden), plugin)
        if (family := built_in_family(files.architecture)) is not None:
            config = files.reader.result()
            if isinstance(getattr(config, "text_config", None), ConfigAttributes):  # transformers has made one up
                raise ModelError(f"The config of {files.model} is not valid: it lacks text_config.")
            return ModelDescription.of(files, config, family)
    from tokenloom.models.generic.loader import describe_generic

    return describe_generic(files)
