"""The endings of the files that hold one sample each, and of those that convgen cannot decode."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
UNREADABLE_SUFFIXES: tuple[str, ...] = (
    *(".jxl", ".dcm", ".dicom", ".nii", ".nii.gz", ".svg", ".psd", ".exr", ".hdr", ".tga", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
SOUND_SUFFIXES = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".w64")
UNREADABLE_SOUND = (".m4a", ".aac", ".wma", ".amr", ".webm", ".3gp", ".mp4")
