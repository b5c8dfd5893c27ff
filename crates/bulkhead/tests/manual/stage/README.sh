mkdir scripts; ln -s "$(command -v bulkhead)" scripts/
