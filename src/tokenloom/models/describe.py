"""From a model's files to its description, with the family that builds it."""

from tokenloom.loading.config_fields import transformers_config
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
            return ModelDescription.of(files, files.reader.result(), family)
    from tokenloom.models.generic.loader import describe_generic

    return describe_generic(files)
