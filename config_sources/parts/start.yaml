# What every config begins with.

# === Imports
package: [$import monai_gen, $from pathlib import Path]
imports: []   # your own
