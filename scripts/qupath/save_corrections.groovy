// Write the corrected outlines of the open QuPath project back, for torchmil fit-masks. Use "Run", once.
// The folder is "corrections" beside the project file, or the script's first argument.
// Only images that differ from their files are written, so that the model does not learn its own answers.

import java.nio.file.Files
import java.nio.file.StandardCopyOption
import qupath.lib.io.PathIO

def project = getProject()
if (project == null)
    throw new IllegalStateException("Open a project first")
def folder = binding.hasVariable("args") && args ? new File(args[0]) : new File(project.getPath().toFile().getParentFile(), "corrections")
if (!folder.isDirectory())
    throw new FileNotFoundException("There is no folder ${folder}; write it with torchmil annotate --outlines")
def files = []
folder.eachFileRecurse { files << it }

// torchmil names a file like its image, with or without the image's suffix.
def filesOf = { String image ->
    def whole = files.findAll { it.name == image + ".geojson" }
    whole ?: files.findAll { it.name == image.replaceFirst(/\.[^.]+$/, "") + ".geojson" }
}
// QuPath adds " - " and the name of a series to the file's name.
def nameOf = { entry -> entry.getImageName().replaceFirst(/(\.\w+) - .*$/, '$1') }
def summaryOf = { objects ->
    objects.collect {
        def roi = it.getROI()
        [it.getPathClass(), Math.round(roi.getArea()), Math.round(10 * roi.getCentroidX()), Math.round(10 * roi.getCentroidY())].join(" ")
    }.sort()
}

int written = 0
for (entry in project.getImageList()) {
    boolean isOpen = getCurrentImageData() != null && getProjectEntry() == entry
    def outlines = (isOpen ? getCurrentHierarchy() : entry.readHierarchy()).getAnnotationObjects()
    if (outlines.isEmpty())
        continue
    def found = filesOf(nameOf(entry))
    if (found.size() > 1 || project.getImageList().count { nameOf(it) == nameOf(entry) } > 1) {
        println "${entry.getImageName()}: several files or images have this name, so export it by hand"
        continue
    }
    def file = found ? found[0] : new File(folder, nameOf(entry) + ".geojson")
    if (file.exists() && summaryOf(PathIO.readObjects(file)) == summaryOf(outlines))
        continue
    def partial = new File(file.getParentFile(), "." + file.getName() + ".partial")
    PathIO.exportObjectsAsGeoJSON(partial, outlines, PathIO.GeoJsonExportOptions.FEATURE_COLLECTION)
    Files.move(partial.toPath(), file.toPath(), StandardCopyOption.REPLACE_EXISTING)
    written++
}
println "Wrote the corrections of ${written} images to ${folder}"
