// Load a folder of torchmil's outlines into all the images of the open QuPath project. Use "Run", once.
// The folder is "corrections" beside the project file, or the script's first argument.
// An image that has annotations already is left as it is.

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

int loaded = 0
for (entry in project.getImageList()) {
    def found = filesOf(nameOf(entry))
    if (found.size() != 1) {
        println "${entry.getImageName()}: ${found.size()} files are named like it, so it is left as it is"
        continue
    }
    boolean isOpen = getCurrentImageData() != null && getProjectEntry() == entry
    def imageData = isOpen ? getCurrentImageData() : entry.readImageData()
    if (imageData.getHierarchy().getAnnotationObjects().isEmpty()) {
        def outlines = PathIO.readObjects(found[0])
        outlines.each { it.setLocked(false) }
        imageData.getHierarchy().addObjects(outlines)
        entry.saveImageData(imageData)
        loaded++
    } else {
        println "${entry.getImageName()}: has annotations already, so it is left as it is"
    }
    if (!isOpen)
        imageData.getServer().close()
}
println "Loaded the outlines of ${loaded} images from ${folder}"
